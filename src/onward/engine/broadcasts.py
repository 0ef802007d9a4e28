"""Finds where a loss compares every example with every other by accident, as in (N, 1) minus (N,)."""

from typing import NamedTuple

from onward.engine.dataflow import Graph, Value

_COMBINING = frozenset(
    {"add", "sub", "mul", "div", "pow", "max", "min", "and", "or", "xor", "select_n"}
    | {"eq", "ne", "lt", "le", "gt", "ge"}
)
# Only a loss that knows of its pairs chooses among them, or multiplies them as a matrix.
_USING_PAIRS = frozenset(
    {"reduce_min", "reduce_max", "argmin", "argmax", "sort", "top_k", "gather", "dot_general", "transpose"}
)


class Broadcast(NamedTuple):
    """An operation on a column and a vector that gives a square."""

    column: tuple[int, ...]
    result: Value


def may_broadcast(graph: Graph, rows: int) -> bool:
    """Whether `find_broadcast` is worth asking. This graph may be that of a whole update."""
    return rows > 1 and any(_broadcast_in(value, rows) for value in graph.values)


def find_broadcast(graph: Graph, rows: int) -> Broadcast | None:
    """Returns an accidental broadcast that reaches the results of a loss on a batch of `rows`, if any."""
    carried: dict[Value, Broadcast] = {}
    stretched: set[Value] = set()  # The squares that only repeat a vector, as a mask of the examples does.
    for value in graph.values:
        squares = [each for each in value.inputs if each.shape.count(rows) > 1]
        if stretched.issuperset(squares) and (squares or value.op == "broadcast_in_dim"):
            stretched.add(value)
        found = next((carried[each] for each in value.inputs if each in carried), None)
        found = found or _broadcast_in(value, rows)
        pairs = [square for square in squares if square not in stretched]
        # Meeting another square shows that pairs are meant, as the product in a distance matrix does.
        is_meant = any(value.op in _USING_PAIRS or square not in carried for square in pairs)
        if found and not is_meant:
            carried[value] = found
            stretched.discard(value)
    return next((carried[output] for output in graph.outputs if output in carried), None)


def _broadcast_in(value: Value, rows: int) -> Broadcast | None:
    if value.op not in _COMBINING or value.shape.count(rows) < 2:
        return None
    vectors = [each.inputs[0] for each in value.inputs if _is_promoted_vector(each, value, rows)]
    operands = [_before_stretching(each) for each in value.inputs]
    columns = [each for each in operands if each.shape[:1] == (rows,) and each.shape[1:][-1:] == (1,)]
    for column in columns:
        for vector in vectors:
            # Comparing something with itself, such as scores with scores, is what a pairwise loss does.
            is_same_thing = (column.fields, column.is_learned) == (vector.fields, vector.is_learned)
            if column.fields and vector.fields and not is_same_thing and not _has_new_axis(column):
                return Broadcast(column.shape, value)
    return None


def _is_promoted_vector(operand: Value, result: Value, rows: int) -> bool:
    """Whether NumPy's rules gave a vector of the examples more axes, and not the user with `[None, :]`."""
    if operand.op != "broadcast_in_dim" or operand.inputs[0].shape != (rows,):
        return False
    if tuple(operand.params["broadcast_dimensions"]) != (len(operand.shape) - 1,):
        return False
    is_by_where = result.op == "select_n" and operand.shape == result.shape
    return is_by_where or operand.is_made_with(result)


def _before_stretching(value: Value) -> Value:
    """`jnp.where` stretches its operands to the full shape first."""
    if value.op == "broadcast_in_dim" and len(value.inputs[0].shape) == len(value.shape):
        return value.inputs[0]
    return value


def _has_new_axis(column: Value) -> bool:
    """Whether the user made this column with `[:, None]`, and has at most scaled it or the like since."""
    while True:
        arrays = [each for each in column.inputs if each.shape]
        if len(arrays) != 1 or arrays[0].shape != column.shape:
            break
        column = arrays[0]
    if column.op != "broadcast_in_dim":
        return False
    return not column.is_made_with(column.inputs[0])  # That is a reduction with `keepdims`.
