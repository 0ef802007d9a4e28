"""The table of file formats, and the options that come with it."""

import pkgutil
import sys

import pytest

import onward
from onward.data.readers import FORMATS, FileOptions
from tests.support import finish, start


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_names_a_real_reader_and_real_options(name):
    assert callable(pkgutil.resolve_name(f"onward.data.readers.{FORMATS[name].reader}"))
    assert set(FORMATS[name].options) <= set(FileOptions.model_fields)


def test_an_unknown_format_is_refused_with_the_known_ones():
    with pytest.raises(onward.UsageError, match=r"format: expected .* but got the text 'xml'") as error:
        onward.load_data("data.xml", format="xml")
    assert all(repr(name) in str(error.value) for name in FORMATS)


def test_load_data_documents_every_format_and_option():
    assert all(f'`"{name}"`' in onward.load_data.__doc__ for name in FORMATS)
    assert all(f" {option}: " in onward.load_data.__doc__ for option in FileOptions.model_fields)


def test_the_options_are_imported_without_jax_or_pyarrow():
    program = "import sys; from onward.data.readers import FileOptions; "
    program += "assert not {'jax', 'pyarrow'} & set(sys.modules)"
    finish(start(sys.executable, "-c", program))
