"""The simulator and the trainer of scenario.py."""

import sys
import time
from pathlib import Path

import numpy as np

import tfstream

if sys.argv[1] == "produce":
    # Sends 0, 1, 2... until the file `stop` appears, and prints how many are acknowledged.
    with tfstream.Producer("tcp://127.0.0.1:7450", "counter", timeout=600) as producer:
        sent = 0
        while not Path("/stop").exists():
            for _ in range(100):
                producer.send({"n": sent, "filler": np.full(64, sent, np.float32)})
                sent += 1
            producer.flush(timeout=600)
            print(sent, flush=True)
            time.sleep(0.1)
elif sys.argv[1] == "fill":
    with tfstream.Producer("tcp://127.0.0.1:7450", sys.argv[2], name="filler", timeout=120) as producer:
        producer.send_batch({"n": np.arange(100), "filler": np.zeros((100, 64), np.float32)})
else:
    # Prints how many the source holds, if they are 0, 1, 2...
    columns = tfstream.open(sys.argv[2], "counter").read()
    assert np.array_equal(columns["n"], np.arange(len(columns["n"])))
    assert (columns["filler"] == columns["n"].astype(np.float32)[:, None]).all()
    print(len(columns["n"]))
