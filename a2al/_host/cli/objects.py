"""These commands store and fetch objects.

The bytes pass through the API, so the host needs no access to the caller's files.
"""

import hashlib
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import click
import httpx2

from a2al import ObjectRef
from a2al._host import process
from a2al._host.cli import output
from a2al._host.cli.client import ApiClient, Json, connect
from a2al._host.cli.flags import FILE, FILE_TO_WRITE, F, Group, aid_option, together
from a2al._host.cli.output import ProgressCallback, progress
from a2al._runtime.objects.objects_admin import for_system, user_path

PIECE_BYTES = 2**18
# There is no limit on reading, since the host is silent while it fetches or hashes.
TRANSFER_TIMEOUT = httpx2.Timeout(None, connect=process.ANSWER_TIMEOUT_S)


def upload(api: ApiClient, aid: str, path: Path) -> Json:
    """Copy a file to the host as an agent's object, and return the host's answer."""

    def pieces() -> Iterator[bytes]:
        count = 0
        size = os.fstat(file.fileno()).st_size
        while piece := file.read(PIECE_BYTES):
            yield piece
            count += len(piece)
            on_progress(count, size or None)

    with user_path(path, "FILE").open("rb") as file, progress(path.name) as on_progress:
        route = f"/agents/{aid}/cas"
        return api.send(
            "POST", route, params={"name": name_of(path)}, content=pieces(), timeout=TRANSFER_TIMEOUT
        )


def name_of(path: Path) -> str:
    """Return a file's name as text, though it may have bytes that are not."""
    return click.format_filename(path.name)


def mention(id: str, file: Json) -> None:
    """Print the line that shows an attached file."""
    size = f", {output.counted(file['size'], 'byte')}" if file.get("size") else ""
    output.say(f"  file {id}{size}: {file.get('name', '')}")


def _checked_id(context: click.Context, parameter: click.Parameter, text: str) -> str:
    try:
        return ObjectRef(text).id
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


def _object_options(function: F) -> F:
    return together(
        aid_option,
        click.option(
            "--hash", "id", metavar="ID", required=True, callback=_checked_id, help="The object's id."
        ),
        click.option("--hint", metavar="AID", help="An agent that has it.  [default: whoever offered it]"),
    )(function)


@click.group("object", cls=Group)
def object_group() -> None:
    """Store and fetch files, for rooms and for chat."""


@object_group.command()
@click.argument("file", type=FILE)
@aid_option
def put(file: Path, aid: str | None) -> None:
    """Copy a file to the host, and print its id."""
    api = connect()
    result = upload(api, api.agent(aid), file)
    if output.is_for_people(result):
        output.say(result["object_id"])


@object_group.command()
@_object_options
def locate(aid: str | None, id: str, hint: str | None) -> None:
    """Say where an object is, without fetching it."""
    api = connect()
    me = api.agent(aid)
    source = api.peer(hint, contact_of=me) if hint else hint
    output.show(api.tool("group_object_locate", aid=me, object_id=id, hint_aid=source))


@object_group.command()
@_object_options
@click.option(
    "-o",
    "--output",
    "path",
    type=FILE_TO_WRITE,
    help="A new file.  [default: in received/ in the host's --files]",
)
@click.option("--access-token", metavar="GRANT", help="With --hint, the grant that came with the object.")
@click.option("--register", is_flag=True, expose_value=False, help="Has no effect: it is always remembered.")
@click.option("--force", is_flag=True, expose_value=False, help="Has no effect: it is always verified.")
def get(aid: str | None, id: str, hint: str | None, path: Path | None, access_token: str | None) -> None:
    """Fetch an object, verify it, and print where it is."""
    if path:
        path = user_path(path, "-o")
        if path.exists() and not path.is_file():
            raise click.BadParameter("It is not an ordinary file.", param_hint="-o")
        _check_replaceable(path, id)
    api = connect()
    me = api.agent(aid)
    source = api.peer(hint, contact_of=me) if hint else hint
    with progress(path.name if path else id[:16]) as on_progress:
        if source or not path:
            arguments = {"aid": me, "object_id": id, "hint_aid": source, "access_token": access_token}
            call = {"tool": "group_object_get", "args": {key: one for key, one in arguments.items() if one}}
            result = api.send("POST", "/mcp/call", json=call, timeout=TRANSFER_TIMEOUT)
        if path:
            path = path.resolve()
            size = _download(api, me, id, path, on_progress)
            result = {"object_id": id, "path": str(path), "size": size}
    if output.is_for_people(result):
        _print_path(result["path"])


def _print_path(path: str) -> None:
    """Print a path: exactly for a script, and for a terminal with any invisible characters spelt out."""
    if sys.stdout.isatty():
        output.say(path)
    else:
        click.echo(os.fsencode(for_system(path)))


def _check_replaceable(path: Path, id: str) -> None:
    """Refuse to replace a file, unless it is empty, as from `mktemp`, or is this very object."""
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != id:
                raise click.ClickException(
                    f"{path} exists, and is not replaced. Delete it, or choose another -o."
                )


def _download(api: ApiClient, aid: str, id: str, path: Path, on_progress: ProgressCallback) -> int:
    """Download an object to a file, and return its size. The file appears only once it is verified."""
    if not path.parent.is_dir():
        raise click.ClickException(f"There is no folder {path.parent}.")
    draft = path.with_name(f".a2al-{secrets.token_hex(8)}.part")
    digest = hashlib.sha256()
    try:
        with (
            draft.open("xb") as file,
            api.stream("GET", f"/agents/{aid}/cas/{id}", timeout=TRANSFER_TIMEOUT) as answer,
        ):
            if path.exists():  # a private file stays so
                shutil.copymode(path, draft)
            total = int(answer.headers.get("content-length", 0)) or None
            for piece in answer.iter_bytes():
                file.write(piece)
                digest.update(piece)
                on_progress(file.tell(), total)
        if digest.hexdigest() != id:
            raise click.ClickException(f"What the host sent is not {id}, so {path} was not written.")
        _check_replaceable(path, id)  # again, since the download may have taken long
        return draft.replace(path).stat().st_size
    finally:
        draft.unlink(missing_ok=True)
