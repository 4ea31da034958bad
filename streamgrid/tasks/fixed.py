"""Options that a task's saved state depends on."""

from streamgrid.api import Context, TaskError


def keep_fixed(ctx: Context, **options: object) -> None:
    """Refuses to resume with other values of these. It uses the state key "fixed"."""
    saved = ctx.state.setdefault("fixed", options)
    for name, value in options.items():
        if saved.get(name, value) != value:
            raise TaskError(
                f"it was saved with {name}: {saved[name]}, and cannot go on with {value}; "
                "change that back, or start the job afresh"
            )
