"""A base and an adapter as one model: the order of the steps, and the side files that result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ckpttools.adapters.adapter import Adapter, sort_tensors
from ckpttools.adapters.checks import measured_rounding
from ckpttools.adapters.draft import Draft, MergeRules
from ckpttools.adapters.embeddings import Rows
from ckpttools.adapters.merge import finish_merge, plan_merge, plan_outline
from ckpttools.adapters.restate import restated
from ckpttools.adapters.sums import add_up, cannot_be_summed
from ckpttools.log import Log
from ckpttools.models.config import architecture, can_generate, main_dtype, text_config
from ckpttools.models.file_roles import TENSOR_SUFFIXES
from ckpttools.models.model import Model, Origin
from ckpttools.models.new_tokenizer import ROLES, adopt_special_tokens, overlay
from ckpttools.models.quantised.dequantise import in_usual_dtypes
from ckpttools.models.side_files import CONFIG, GENERATION_CONFIG, SideFiles, is_tokenizer_file, same_content
from ckpttools.models.tokenizer import token_count, token_ids
from ckpttools.tensors.dtypes import FLOAT32, DType
from ckpttools.wording import listed


class Merge:
    """One merge. `plan` does its arithmetic lazily, or `outline` leaves that to PEFT; `model` gives the result."""

    def __init__(
        self,
        adapter: Adapter,
        base: Model,
        tokenizer: SideFiles | None,
        rules: MergeRules,
        dtype: DType | None,
        log: Log,
    ) -> None:
        self._base, self._asked_dtype, self._log = base, dtype, log
        config = base.side_files.json(CONFIG)
        self.draft = Draft(
            restated(adapter, base.tensors, config, log), base.path, dict(base.tensors), config, rules, log
        )
        self.dtype = dtype or main_dtype(in_usual_dtypes(base.tensors)) or FLOAT32
        self.rows: Rows | None = None
        newer = adapter.model.side_files
        self._newer = newer if tokenizer is None else newer.without(*filter(is_tokenizer_file, newer)) | tokenizer
        self._files = overlay(base.side_files, self._newer, log)
        self._ids = token_ids(self._files)
        self._rounding_loss: float | None = None
        self._others: Sequence[Merge] = ()

    @staticmethod
    def in_order(merges: Sequence[Merge]) -> list[Merge]:
        """Put last the merge whose tokenizer the output is to have. Two new vocabularies are an error."""
        old = token_ids(merges[0]._base.side_files) if merges[1:] else {}
        ordered = sorted(merges, key=lambda merge: (merge._ids != old, merge._newer.has_tokenizer))
        for merge in ordered:
            if merge._ids not in (old, ordered[-1]._ids):
                raise cannot_be_summed(merge.draft, ordered[-1].draft, "they were trained with two vocabularies")
        return ordered

    def plan(self, others: Sequence[Merge] = (), *, measure_rounding: bool) -> None:
        """Plan this merge, and add the changes of `others`, which are merges into the same base."""
        merges, base, config = [*others, self], in_usual_dtypes(self.draft.tensors), self.draft.family.config
        for merge in merges:
            merge.rows = plan_merge(merge.draft, merge._tokens_to_serve())
        if others:
            resized = next((merge.rows for merge in merges if merge.rows and merge.rows.final != merge.rows.base), None)
            add_up([merge.draft for merge in merges], config, resized.final if resized else None)
            self.rows, self._others = resized or self.rows, others
            self._take_side_files(others)
        finish_merge(self.draft, base, max(merge.draft.missing_prefix for merge in merges), self._asked_dtype)
        if measure_rounding:
            self._rounding_loss = measured_rounding(self.draft.changes, self.dtype, self._log)

    def outline(self) -> None:
        self.rows = plan_outline(sort_tensors(self.draft.adapter), self.draft, self._tokens_to_serve())

    def model(self) -> Model:
        base, adapter = self._base, self.draft.adapter.model
        details = {
            "peft_type": self.draft.adapter.config.peft_type,
            "base": str(base.path),
            "step": adapter.origin.details.get("step"),
            "vocab_size": self.rows and self.rows.final,
            "rounding_loss": self._rounding_loss,
        }
        drafts = [merge.draft for merge in (*self._others, self)]
        adapters = [draft.adapter.model for draft in drafts]
        if self._others or self.draft.rules.weight != 1:
            details["sources"] = [str(each.path) for each in adapters]
            details["weights"] = [draft.rules.weight for draft in drafts]
        for draft in (draft for draft in drafts if draft.rules.weight != 1):
            if whole := [name for name, change in draft.by_name.items() if change.replaces_base]:
                where = draft.adapter.model.path
                self._log.note(f"The weight scales updates only, so {listed(whole)} of {where} counts in full.")
        if dropped := {key for each in adapters for key in each.metadata} - {"format"}:
            self._log.note(f"The adapter's safetensors metadata is not copied: {listed(sorted(dropped))}.")
        files = (*base.origin.files, *(path for each in adapters for path in each.origin.files))
        return replace(
            base,
            tensors=self.draft.tensors,
            origin=Origin("model", adapter.path, files, details=details),
            side_files=self._side_files(),
            missing=(*base.missing, *(name for each in adapters for name in each.missing)),
        )

    def _take_side_files(self, others: Sequence[Merge]) -> None:
        """Carry the other adapters' files where this one has none of the name, and name those that lose."""
        base = self._base.side_files
        for newer in (other._newer.without(CONFIG) for other in reversed(others)):
            own = [name for name in newer if name not in base or not same_content(newer, base, name)]
            is_free = {name: name not in self._newer and not name.endswith(".py") for name in own}
            taken = newer.only(name for name in own if is_free[name] and not is_tokenizer_file(name))
            self._files, self._newer = self._files | taken, self._newer | taken
            lost = [n for n in own if n not in taken and not (n in self._newer and same_content(newer, self._newer, n))]
            if lost:
                tell = (
                    self._log.warn
                    if any("chat_template" in n or n.endswith(TENSOR_SUFFIXES) for n in lost)
                    else self._log.note
                )
                paths = listed(str(newer.path(name)) for name in lost)
                tell(f"Not copied, since the files of {self.draft.adapter.model.path} win: {paths}.")

    def _tokens_to_serve(self) -> int:
        """Return the rows that the tokenizer needs. Some published ones list tokens that never had a row."""
        tokens, rows = token_count(self._ids), text_config(self.draft.config).get("vocab_size")
        if type(rows) is int and tokens > rows and token_count(token_ids(self._base.side_files)) == tokens:
            self._log.warn(
                f"The base's own tokenizer has {tokens} tokens for {rows} rows. Unless the adapter has rows for the "
                "rest, they get none; `ckpt resize-embeddings --tokenizer` adds them."
            )
            return rows
        return tokens

    def _side_files(self) -> SideFiles:
        config, before = self.draft.config, self._base.side_files
        files = self._files.with_json(CONFIG, config)
        is_new_task = architecture(config) != architecture(before.json(CONFIG))
        if is_new_task and not can_generate(config):
            files = files.without(GENERATION_CONFIG)
        # A classifier finds the end of a text by the pad id.
        roles = ROLES if self._newer.has_tokenizer or is_new_task else ("eos",)
        return adopt_special_tokens(files, before, self._ids, roles, self._log)
