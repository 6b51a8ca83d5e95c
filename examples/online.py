"""Online training: a trainer follows a folder, a server follows the trainer, and new ids catch on.

Run `python examples/online.py OUT`.
"""

import json
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen


@contextmanager
def longtail(*arguments):
    print("$ longtail", *arguments, flush=True)
    command = [sys.executable, "-m", "longtail", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()  # A trainer saves first, and the same command resumes it.


def log_clicks(file, chances, rows=2000):
    """Appends impressions of the items, each clicked with its chance."""
    for item in random.choices(list(chances), k=rows):
        click = random.random() < chances[item]
        file.write(f"{click:d},user{random.randrange(500)},{item}\n")
    file.flush()


def scores(url, items):
    request = {"shared": {"user_id": "user1"}, "rows": [{"item_id": item} for item in items]}
    with urlopen(f"{url}/predict", json.dumps(request).encode()) as answer:
        found = json.load(answer)
    return found["version"], found["outputs"]["click"]


def wait_for(condition, trainer):
    while not condition():
        if trainer.poll() is not None:
            sys.exit("the trainer has stopped")
        time.sleep(0.1)


def main(out):
    random.seed(0)
    clicks, bundle = out / "clicks", out / "bundle"
    clicks.mkdir(parents=True)
    chances = {f"item{number}": random.random() for number in range(20)}
    flags = "--label", "click", "--batch-size", 128, "--out", out / "run", "--publish", bundle
    with (clicks / "log.csv").open("w") as log:
        log.write("click,user_id,item_id\n")
        log_clicks(log, chances, rows=10_000)
        with longtail("train", clicks, "--follow", *flags) as trainer:
            wait_for(lambda: any(bundle.glob("v*/manifest.json")), trainer)
            with longtail("serve", bundle, "--port", "0") as server:
                url = server.stdout.readline().split()[3].rstrip(",")  # "Ready: REST at URL, ..."
                new = {"hit": 0.95, "flop": 0.05}
                for _ in range(5):
                    version, (hit, flop) = scores(url, new)
                    print(f"version {version}: hit {hit:.2f}, flop {flop:.2f}", flush=True)
                    log_clicks(log, chances | new)
                    wait_for(lambda seen=version: scores(url, new)[0] > seen, trainer)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
