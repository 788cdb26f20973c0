"""Reads, without a copy, the frames that a C++ program draws.

The argument is the path of that program, examples/send_frames.cc.
"""

import os
import subprocess
import sys
import time

import tensord

FRAMES = 2000


def main(program: str = "send_frames") -> None:
    with tensord.temporary() as store:
        environment = os.environ | {"TENSORD_SOCKET": store.socket}
        with subprocess.Popen([program, "camera", str(FRAMES)], env=environment):
            frames = store.channel("camera", timeout=60)
            start, intact = time.perf_counter(), 0
            for frame in frames:  # It ends when the sender has closed the channel.
                image = frame.numpy()  # Valid until the loop moves on.
                intact += bool(image[0, 0, 0] == image[-1, -1, -1] == frame.sequence % 256)
    print(
        f"{intact} frames of {image.shape}, {FRAMES / (time.perf_counter() - start):.0f} a second"
    )
    if intact != FRAMES:
        raise SystemExit("some frames were lost or damaged")


if __name__ == "__main__":
    main(*sys.argv[1:])
