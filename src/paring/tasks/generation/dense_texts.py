"""The texts that the dense model generates, which are kept in the cache.

A source is what a text is generated from: a clip of speech, or a sentence to translate. Its reference is the right
text. Teacher forcing uses the dense model's texts in place of any references. The compressed model should keep writing
as the dense one does, whereas a reference may be in another style, such as capitals without punctuation.
"""

import json
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

_LOCK_SECONDS = 600  # how long to wait while another job writes


class DenseTexts:
    """Gives the dense model's tokens for sources, and generates only those that the database at `path` lacks.

    A source has a `digest`, by which it is looked up. `generate` takes a list of sources, and returns their tokens.
    """

    def __init__(self, path: Path, generate: Callable[[list[Any]], list[list[int]]]) -> None:
        self.path = path
        self.generate = generate

    def __call__(self, sources: Sequence[Any]) -> list[list[int]]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()  # marks it as used, so that the cache keeps it
        with closing(sqlite3.connect(self.path, timeout=_LOCK_SECONDS, isolation_level=None)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS texts (digest INTEGER PRIMARY KEY, tokens TEXT)")

            def stored(source: Any) -> Any:
                row = database.execute("SELECT tokens FROM texts WHERE digest = ?", [source.digest]).fetchone()
                return None if row is None else json.loads(row[0])

            if missing := [source for source in sources if stored(source) is None]:
                texts = zip(missing, self.generate(missing), strict=True)
                rows = [(source.digest, json.dumps(tokens)) for source, tokens in texts]
                database.executemany("INSERT OR IGNORE INTO texts VALUES (?, ?)", rows)
            return list(map(stored, sources))
