"""Which of a report's trials becomes the model. Test results never choose the seed."""

from poolbench.errors import InputError, suggestion
from poolbench.results.metrics import METRICS
from poolbench.results.report import Report, SettingRecord, TrialRecord


def choose_setting(report: Report, name: str | None) -> SettingRecord:
    settings = {setting.name: setting for setting in report.settings}
    if name is None and len(settings) == 1:
        return report.settings[0]
    if name is None:
        raise InputError(
            f"the report has {len(settings)} settings: name one as the setting, such as {next(iter(settings))!r}"
        )
    if name not in settings:
        raise InputError(f"no setting {name!r}: {suggestion(name, settings)}")
    return settings[name]


def choose_trial(report: Report, setting: SettingRecord, operator: str | None) -> tuple[TrialRecord, str]:
    """The trial, and in words how it was chosen. Without `operator`, it is one of the leaderboard's first entry."""
    label = _label(report, setting, operator)
    own = [trial for trial in report.trials if (trial.setting, trial.label) == (setting.name, label)]
    if not (sound := [trial for trial in own if trial.status == "ok"]):
        raise InputError(f"no trial of {label} finished" + (f": {own[0].error}" if own else ""))
    # Size and time say nothing of which seed learned best.
    metric = "accuracy" if report.metric in ("parameters", "seconds") else report.metric
    if not (validated := [trial for trial in sound if metric in trial.validation]):
        return sound[0], "the first, since the study has no validation data"
    sign = 1 if METRICS[metric].fraction else -1
    best = max(validated, key=lambda trial: (sign * trial.validation[metric], -trial.validation.get("loss", 0)))
    return best, f"the best of {len(validated)} by validation {metric}"


def _label(report: Report, setting: SettingRecord, operator: str | None) -> str:
    standings = [each for each in report.leaderboard if each.setting == setting.name]
    if operator is None:
        return next((each.label for each in standings if each.entry and each.n), setting.operators[0].label)
    labels = [each.label for each in setting.operators]
    if operator in labels:
        return operator
    # A swept operator's name stands for the variant that validation data chose.
    entries = [each.label for each in standings if each.entry and each.label.partition("(")[0] == operator]
    if len(entries) == 1:
        return entries[0]
    raise InputError(f"no single operator {operator!r}: {suggestion('' if entries else operator, entries or labels)}")
