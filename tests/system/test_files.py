import os
import threading

from paring.system.files import MAX_BYTES, read_text


def test_a_pipe_is_read_whole_up_to_the_callers_limit(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    size = MAX_BYTES + 1000
    writer = threading.Thread(target=pipe.write_text, args=("a" * size,))
    writer.start()
    assert len(read_text(pipe, most_bytes=2 * MAX_BYTES)) == size
    writer.join()
