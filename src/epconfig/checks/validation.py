"""All the rules, applied to config files with no onnxruntime."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from epconfig.checks import check_setup
from epconfig.checks.files import absent_inputs, blocked_folders, overwrites
from epconfig.checks.formats import check_format
from epconfig.checks.model import check_model, forecast, inspect
from epconfig.checks.releases import check_releases
from epconfig.codes import Code
from epconfig.config.resolve import Resolved, resolve
from epconfig.config.setup import Setup
from epconfig.config.stack import Layer, Stack
from epconfig.errors import Finding, ModelError, info
from epconfig.model.data import ModelData, NotFetchedError
from epconfig.model.inspection import Inspection
from epconfig.options.releases import releases_in

DryRun = Callable[[Setup, Inspection | None], Iterable[Finding]]

_MENDED_BY_A_LATER_LAYER = (
    Code.MISSING_KEY,
    Code.IGNORED_OPTION,
    Code.REQUIRE_NOT_LISTED,
    Code.INVALID_PROFILE,
    Code.CONFLICTING_OPTIONS,
)


def check_layers(stack: Stack, layers: Sequence[Layer], onnxruntime: str | None = None) -> Resolved:
    """Resolve the layers, and add the findings of every rule that needs no file system."""
    resolved = resolve(layers, stack.base[-1])
    setup = resolved.setup
    setup.provenance.tables_for_others = stack.tables_for_others
    if stack.complete:
        resolved.findings += check_setup(setup)
        resolved.findings += check_releases(setup, releases_in(onnxruntime or setup.onnxruntime))
    else:  # What is missing may well be in the file that could not be read.
        resolved.findings = [found for found in resolved.findings if found.code != Code.MISSING_KEY.value]
    resolved.findings = _in_order(map(setup.provenance.locate, resolved.findings))
    return resolved


def _in_order(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(dict.fromkeys(findings), key=lambda found: (found.file or "", found.line or 0))


@dataclass
class Validator:
    model: str | None = None
    onnxruntime: str | None = None
    dry_run: DryRun | None = None
    ignored: Collection[str] = ()
    """Codes whose errors do not keep a dry run from being made."""
    _inspections: dict[tuple[str, str | None], Inspection] = field(default_factory=dict)

    def check(self, stack: Stack, *, is_base: bool) -> list[Finding]:
        """The base, then what each environment adds. `is_base` is for a file that another one completes."""
        base = self._check_layers(stack, None)
        in_envs = [(env, found) for env in stack.env_names for found in self._check_layers(stack, env)]
        seen, remaining = set(base), {found for _, found in in_envs}
        if stack.envs and not any(_lacks_providers(found) for _, found in in_envs):
            message = "providers is set only in environments, so one must always be chosen"
            base = [
                replace(found, severity="info", message=message, hint=None) if _lacks_providers(found) else found
                for found in base
                if _lacks_providers(found) or found in remaining or Code(found.code) not in _MENDED_BY_A_LATER_LAYER
            ]
        findings = base + [replace(found, env=env) for env, found in in_envs if found not in seen]
        # A base with providers of its own can be deployed, so only what it leaves to be filled in is excused.
        excused = _MENDED_BY_A_LATER_LAYER if any(map(_lacks_providers, base)) else (Code.MISSING_KEY,)
        return [found for found in findings if not (is_base and Code(found.code) in excused)]

    def _check_layers(self, stack: Stack, env: str | None) -> list[Finding]:
        resolved = check_layers(stack, stack.layers(env), self.onnxruntime)
        setup = replace(resolved.setup, onnxruntime=self.onnxruntime) if self.onnxruntime else resolved.setup
        path = os.path.abspath(self.model) if self.model else setup.model
        inspection, unusable = self._inspect(setup, path)
        findings = [*resolved.findings, *absent_inputs(setup, path, "warning"), *unusable]
        findings += [*overwrites(setup, path, inspection), *blocked_folders(setup, path)]
        if inspection:
            findings += check_model(setup, inspection)
        if inspection and setup.knows("onnxruntime"):
            findings += check_format(setup, inspection, releases_in(setup.onnxruntime))
        if stack.complete:
            findings += forecast(setup, inspection)
        if self.dry_run and not any(map(_lacks_providers, findings)):
            if any(found.severity == "error" and found.code not in self.ignored for found in findings):
                findings.append(info(Code.NOT_CHECKED, "", "no dry run was made", "mend the errors first"))
            else:
                findings += self.dry_run(setup, None if unusable else inspection)
        return _in_order(map(setup.provenance.locate, findings))

    def _inspect(self, setup: Setup, path: str | None) -> tuple[Inspection | None, list[Finding]]:
        """The model, if its graph can be read, and what keeps it from loading."""
        inspection = None
        try:
            if path:
                candidate = inspect(setup, ModelData.from_file(path))
                inspection = self._inspections.setdefault((path, candidate.data_folder), candidate)
                inspection.check_whole()
        except NotFetchedError as failure:
            hint = "what depends on it was not checked, and a session cannot be created without it"
            return inspection, [Finding("warning", Code.MISSING_FILE.value, "model", str(failure), hint)]
        except ModelError as failure:
            return None, [Finding("error", Code.INVALID_MODEL.value, "model", str(failure))]
        return inspection, []


def _lacks_providers(finding: Finding) -> bool:
    return (finding.code, finding.key) == (Code.MISSING_KEY.value, "providers")
