"""The ways in which rowferry can fail the campaign."""

from enum import Enum


class Fault(Enum):
    SILENT_DIFFERENCE = "a run succeeded, and the target differs from the source"
    NO_ADVICE = "a run failed without advice that can be followed"
    BAD_ADVICE = "following a run's advice did not help"
    STOP_AFTER_MAINTENANCE = "routine maintenance alone stopped a job"
    SOURCE_HARMED = "the source refuses its own writes"
    CRASH = "rowferry crashed, hung or reported a bug"


class Finding(Exception):
    def __init__(self, fault: Fault, detail: str) -> None:
        super().__init__(f"{fault.value}: {detail}")
        self.fault = fault
        self.detail = detail
