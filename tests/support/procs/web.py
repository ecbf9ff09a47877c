"""The manual's recipe for several workers, with a slow route and a consumer that logs what it does."""

import os
import re
from pathlib import Path

import anyio

PAGE = Path(__file__).parents[3] / "docs" / "how-to" / "deploying.md"

recipe = {}
for block in re.findall(r"^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE):
    if "@app." in block:
        exec(block, recipe)
app = recipe["app"]
answer_notes = recipe["answer_notes"]


def log(word, detail):
    """One write to a file in append mode, so the lines of all the workers are in the order of events."""
    with open("workers.log", "a") as file:
        file.write(f"{os.getpid()} {word} {detail}\n")


class LoggedAgent:
    """An agent whose inbox logs each message as it is taken, and as done once the next is asked for."""

    def __init__(self, agent):
        self.inbox = self._logged(agent)

    async def _logged(self, agent):
        log("ready", agent.aid)
        async for message in agent.inbox:
            log("took", message.text)
            await anyio.sleep(0.02)  # the work, in which a kill may find it
            yield message
            log("done", message.text)


recipe["answer_notes"] = lambda agent: answer_notes(LoggedAgent(agent))


@app.post("/slow")
async def slow(seconds: float):
    log("began", seconds)
    await anyio.sleep(seconds)
    return os.getpid()
