"""Objects, in and out. The bytes pass through the API, so the host needs no access to the caller's files."""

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
from a2al._host.cli.client import Client, Json, connect
from a2al._host.cli.flags import FILE, FILE_TO_WRITE, F, Group, aid_option, together
from a2al._host.cli.progress import Moved, progress
from a2al._runtime.objects.objects_admin import for_system, user_path

PIECE_BYTES = 2**18
PATIENT = httpx2.Timeout(None, connect=process.ANSWER_S)  # the host is silent while it fetches or hashes


def upload(api: Client, aid: str, path: Path) -> Json:
    def pieces() -> Iterator[bytes]:
        count, size = 0, os.fstat(file.fileno()).st_size
        while piece := file.read(PIECE_BYTES):
            yield piece
            moved(count := count + len(piece), size or None)

    with user_path(path, "FILE").open("rb") as file, progress(path.name) as moved:
        route = f"/agents/{aid}/cas"
        return api.send("POST", route, params={"name": name_of(path)}, content=pieces(), timeout=PATIENT)


def name_of(path: Path) -> str:
    """A file's name may have bytes that are not text."""
    return click.format_filename(path.name)


def mention(id: str, file: Json) -> None:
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
    if output.is_for_people(result := upload(api, api.agent(aid), file)):
        output.say(result["object_id"])


@object_group.command()
@_object_options
def locate(aid: str | None, id: str, hint: str | None) -> None:
    """Say where an object is, without fetching it."""
    me = (api := connect()).agent(aid)
    holder = hint and api.peer(hint, contact_of=me)
    output.show(api.tool("group_object_locate", aid=me, object_id=id, hint_aid=holder))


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
    path = path and user_path(path, "-o")
    if path and path.exists() and not path.is_file():
        raise click.BadParameter("It is not an ordinary file.", param_hint="-o")
    if path:
        _check_free(path, id)
    me = (api := connect()).agent(aid)
    holder = hint and api.peer(hint, contact_of=me)
    with progress(path.name if path else id[:16]) as moved:
        if holder or not path:
            arguments = {"aid": me, "object_id": id, "hint_aid": holder, "access_token": access_token}
            call = {"tool": "group_object_get", "args": {key: one for key, one in arguments.items() if one}}
            result = api.send("POST", "/mcp/call", json=call, timeout=PATIENT)
        if path:
            size = _download(api, me, id, path := path.resolve(), moved)
            result = {"object_id": id, "path": str(path), "size": size}
    if output.is_for_people(result):
        _print_path(result["path"])


def _print_path(path: str) -> None:
    """A script gets the very path. A terminal is shown any marks in it that it would not display."""
    if sys.stdout.isatty():
        output.say(path)
    else:
        click.echo(os.fsencode(for_system(path)))


def _check_free(path: Path, id: str) -> None:
    """Nothing is lost with a file that is empty, as from `mktemp`, or that is this very object."""
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != id:
                raise click.ClickException(
                    f"{path} exists, and is not replaced. Delete it, or choose another -o."
                )


def _download(api: Client, aid: str, id: str, path: Path, moved: Moved) -> int:
    """The file appears only once it is the whole, verified object."""
    if not path.parent.is_dir():
        raise click.ClickException(f"There is no folder {path.parent}.")
    draft, digest = path.with_name(f".a2al-{secrets.token_hex(8)}.part"), hashlib.sha256()
    try:
        with (
            draft.open("xb") as file,
            api.stream("GET", f"/agents/{aid}/cas/{id}", timeout=PATIENT) as answer,
        ):
            if path.exists():  # a private file stays so
                shutil.copymode(path, draft)
            total = int(answer.headers.get("content-length", 0)) or None
            for piece in answer.iter_bytes():
                file.write(piece)
                digest.update(piece)
                moved(file.tell(), total)
        if digest.hexdigest() != id:
            raise click.ClickException(f"What the host sent is not {id}, so {path} was not written.")
        _check_free(path, id)  # again, since the download may have taken long
        return draft.replace(path).stat().st_size
    finally:
        draft.unlink(missing_ok=True)
