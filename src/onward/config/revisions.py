"""Ties each Hub address in a config to one commit, so that a run always gets the same model and tokenizer."""

import dataclasses
import functools
from pathlib import Path

from onward.config.jobs import Job
from onward.config.values import map_texts, texts
from onward.runs.record import Record
from onward.utils.hub import HUB, pinned_address


def recorded_addresses(run: Path) -> list[str]:
    """Returns the Hub addresses among the settings of the run in this folder, if there is one."""
    record = Record.read(run)
    return [text for _, text in texts(record.settings) if text.startswith(HUB)] if record else []


def with_revisions(job: Job, earlier_addresses: list[str]) -> Job:
    """Returns the job with `@commit` behind the addresses of its model and its tokenizers.

    Args:
        job: The job.
        earlier_addresses: Those that its run has recorded. An address without a revision gets theirs.

    Raises:
        UsageError: An address is malformed, or can be found neither on the Hub nor in its cache.
    """
    recorded = list(earlier_addresses)

    @functools.cache
    def pin(address: str, key: str) -> str:
        earlier = [each for each in recorded if each.startswith(f"{address.rstrip('/')}@")]
        with job.draft.blaming():
            return earlier[0] if earlier else pinned_address(address, key)

    def pin_tokenizer(name: object, text: str) -> str:
        return pin(text, "data") if name == "tokenizer" and text.startswith(HUB) else text

    values = dict(job.draft.values)
    pretrained = job.config.model.pretrained
    if pretrained and pretrained.source.startswith(HUB):
        values["model"] = values["model"] | {"source": pin(pretrained.source, "model")}
        recorded.append(values["model"]["source"])  # Its tokenizer must come from the same commit.
    # The arguments of the user's own data function are left as they are.
    if not any(path[-1] == "use" for path, _ in texts(values["data"]["train"])):
        values["data"] = map_texts(pin_tokenizer, values["data"])
    if values == job.draft.values:
        return job
    draft = dataclasses.replace(job.draft, values=values)
    return dataclasses.replace(job, draft=draft, config=draft.check())
