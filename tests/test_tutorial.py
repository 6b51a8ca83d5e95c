"""The tutorial's commands, taken from its page, do what the page says."""

import contextlib
import json
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import urlopen

import pandas as pd
import pytest
from training import forking

from longtail.bundle.directory import Bundle

PAGE = (Path(__file__).parent.parent / "docs/tutorial.md").read_text()
STEPS = re.findall(r"^```sh\n(.*?)^```\n(?:\n```(?:text|json)\n(.*?)^```)?", PAGE, re.S | re.M)
USER = 201


class Reader:
    """Pastes commands into a folder. Only the server's port differs from the page's."""

    def __init__(self, folder, cleanup):
        self.folder, self.cleanup, self.address = folder, cleanup, None

    def paste(self, block):
        """Runs a block of commands, and returns all that they print."""
        if block.startswith("python "):
            command = shlex.quote(sys.executable) + block.removeprefix("python")
            return subprocess.check_output(command, shell=True, cwd=self.folder, text=True)
        return "".join(
            self._run(*shlex.split(one)) for one in block.replace("\\\n", "").splitlines()
        )

    def _run(self, program, *words):
        if program == "curl":
            return self._curl(*words)
        assert program == "longtail"
        if words[0] == "serve":
            return self._serve(words)
        done = forking.run(words, self.folder)
        assert done.returncode == 0, done.stderr
        return done.stderr + done.stdout

    def _serve(self, words):
        command = [sys.executable, "-m", "longtail", *words, "--port", "0"]
        server = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, text=True)
        self.cleanup.enter_context(server)
        self.cleanup.callback(server.terminate)
        ready = server.stdout.readline()
        self.address = re.search(r"http://[\d.:]+", ready)[0]
        return ready

    def _curl(self, url, flag, body):
        """Sends what curl would, once the server has loaded the live version."""
        assert flag == "-d"
        live = [str(Bundle(self.folder / "likes").latest())]
        while json.loads(self._ask("localhost:8000/v2/models/likes"))["versions"] != live:
            time.sleep(0.05)
        return self._ask(url, body.encode())

    def _ask(self, url, body=None):
        with urlopen(url.replace("localhost:8000", self.address), body) as answer:
            return answer.read().decode()


def follow(folder, most_films=None):
    """Does each step, and returns what it printed. With `most_films`, only the most rated stay."""
    with contextlib.ExitStack() as cleanup:
        reader = Reader(folder, cleanup)
        printed = [reader.paste(STEPS[0][0])]
        if most_films:
            kept = pd.read_csv(folder / "ratings.csv").film.value_counts().index[:most_films]
            for path in folder.glob("*.csv"):
                rows = pd.read_csv(path)
                rows[rows.film.isin(kept)].to_csv(path, index=False)
        return printed + [reader.paste(block) for block, _ in STEPS[1:]]


def check_the_story(folder, printed):
    def of(words):
        return [text for (block, _), text in zip(STEPS, printed, strict=True) if words in block]

    [trained] = of("--out runs/next")
    ours, popular = map(float, re.findall(r"(?m)^  .*: hit rate@10 ([\d.]+)", trained))
    assert ours > popular
    assert (folder / "runs/likes/report.html").exists()

    found, animated, before, during, after = map(json.loads, of("curl"))
    ratings, films = (pd.read_csv(folder / name) for name in ("ratings.csv", "films.csv"))
    unseen = set(films.film) - set(ratings.film[ratings.user == USER])
    assert all(len(unseen & set(answer["items"])) == 3 for answer in (found, before, during))
    genres = films.set_index("film").genres[animated["items"]]
    assert genres.str.contains("Animation").tolist() == [True] * 3
    assert 1 > before["scores"][0] >= before["scores"][-1] > 0.5

    assert "Live: version 1 " in of("--publish likes")[0]
    assert "Live: version 2 " in of("--publish-anyway")[0]
    assert re.search(r"AUC +likes@2 .* worse", of("longtail compare")[0])
    assert during["items"] != before["items"]
    assert after == before
    assert not Bundle(folder / "likes").rollback()


def shape(line):
    """A line without what depends on the machine: its figures, their padding and its paths."""
    return " ".join(re.sub(r"\d[\d,.]*", "0", re.sub(r"(?<!\S)/\S+/", "", line)).split())


def test_on_the_most_rated_films(tmp_path):
    check_the_story(tmp_path, follow(tmp_path, most_films=100))


@pytest.mark.slow
def test_on_all_the_ratings_with_the_output_that_the_page_shows(tmp_path):
    printed = follow(tmp_path)
    check_the_story(tmp_path, printed)
    for (block, shown), text in zip(STEPS, printed, strict=True):
        if block.startswith("curl"):
            assert json.loads(shown).keys() == json.loads(text).keys()
        else:
            assert set(map(shape, shown.splitlines())) <= set(map(shape, text.splitlines()))
