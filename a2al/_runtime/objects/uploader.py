"""The owner of one agent's uploads to mailboxes, which runs an `UploadJob` for each."""

import logging
from functools import partial

import anyio

from a2al._base.concurrency import TaskScope
from a2al._base.errors import StorageFailed
from a2al._runtime.agent_store import Transaction
from a2al._runtime.objects import uploads_sql
from a2al._runtime.objects.upload_job import UploadContext, UploadJob
from a2al._runtime.objects.uploads_sql import Upload

MAKE_WAY_PART = 1 / 3  # of the time that a close has left, for which a fetch holds back an upload

logger = logging.getLogger("a2al.objects")


class Uploader:
    """Starts the uploads that are queued or that an earlier run has left, and lets a closing node wait."""

    def __init__(self, context: UploadContext, task_scope: TaskScope) -> None:
        self._context = context
        self._task_scope = task_scope
        self._jobs: dict[str, UploadJob] = {}  # by grant
        self._by_key: dict[str | bytes, dict[UploadJob, None]] = {}  # by message, and by audience
        self._is_loading = False
        queue = context.blob_store.uploads
        queue.on_added.append(self._start_job)
        queue.on_changed.append(self._wake)
        context.policy_store.on_change.append(partial(self._wake, None))

    def start(self) -> None:
        self._is_loading = True
        self._task_scope.start(self._load)

    def close(self) -> None:
        """Stop, and warn of entries' files that no mailbox has. Messages' files have their own warning."""
        self._task_scope.close()
        count = sum(job.is_stranded and not job.upload.message for job in self._jobs.values())
        if count and not self._context.blob_store.agent_store.agent_context.removed:
            logger.warning(
                "The node closed before its mailboxes had taken %d of the files in its rooms. Members that "
                "are away can fetch those only when it next runs, or from another member.",
                count,
            )

    def hurry(self, deadline: float) -> None:
        """Begin every upload now, since the node is to close by the deadline."""
        context = self._context
        if not context.is_closing:
            now = anyio.current_time()
            context.is_closing = True
            context.make_way_until = now + (deadline - now) * MAKE_WAY_PART
            self._wake(None)

    async def flushed(self) -> None:
        """After `hurry`, wait until each upload is whole or has stopped making progress."""
        while self._is_loading or any(job.is_active for job in self._jobs.values()):
            await self._context.job_settled.wait()
        await self._context.releaser.flushed()

    async def _load(self) -> None:
        def read(tx: Transaction) -> tuple[list[Upload], int]:
            return uploads_sql.listed(tx.db, tx.agent), uploads_sql.count_owed_releases(tx.db, tx.agent)

        try:
            uploads, owed = await self._context.blob_store.agent_store.run(read)
        except StorageFailed as error:
            logger.error("Files are not uploaded until the next start. %s", error)
        else:
            for upload in uploads:
                self._start_job(upload)
            if owed:
                self._context.releaser.start()
        self._is_loading = False
        self._context.job_settled.notify()

    def _start_job(self, upload: Upload) -> None:
        if upload.attachment.grant not in self._jobs:
            job = self._jobs[upload.attachment.grant] = UploadJob(upload, self._context)
            for key in _keys(upload):
                self._by_key.setdefault(key, {})[job] = None
            self._task_scope.start(partial(self._run, job))

    async def _run(self, job: UploadJob) -> None:
        await job.run()
        del self._jobs[job.upload.attachment.grant]
        for key in _keys(job.upload):
            del self._by_key[key][job]
            if not self._by_key[key]:
                del self._by_key[key]
        self._context.job_settled.notify()

    def _wake(self, key: str | bytes | None) -> None:
        for job in self._jobs.values() if key is None else self._by_key.get(key, ()):
            job.wake()


def _keys(upload: Upload) -> list[str | bytes]:
    return [upload.audience, upload.message] if upload.message else [upload.audience]
