"""Objects. Progress is reported on the thread that asked for the object."""

from functools import partial
from pathlib import Path
from typing import Any, final

import a2al
from a2al._runtime.objects.objects import check_progress
from a2al.blocking._loop import Errands
from a2al.blocking._twin import Twin, mirror, parameters_of


@final
class Objects(Twin[a2al.Objects]):
    put = mirror(a2al.Objects.put)
    remove = mirror(a2al.Objects.remove)
    list = mirror(a2al.Objects.list)

    @parameters_of(a2al.Objects.get)
    def get(self, *args: Any, progress: Any = None, **options: Any) -> Path:
        def report(done: int, total: int | None) -> None:
            task_scope.put(partial(progress, done, total))

        check_progress(progress)
        task_scope = Errands()
        options["progress"] = None if progress is None else report
        return self._loop.call(lambda: self._inner.get(*args, **options), task_scope=task_scope)
