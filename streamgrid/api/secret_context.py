"""What a built-in task sees if it names secrets in its hints. None of it is promised to users."""

from abc import abstractmethod

from streamgrid.api.record_context import RecordContext


class SecretContext(RecordContext):
    @abstractmethod
    def secret(self, name: str) -> str:
        """The value of a secret that the task's hints name. Raises TaskError."""
