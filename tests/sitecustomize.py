"""Python imports this in each process that running.py starts.

Such a process spends a third of its short life collecting garbage among PyTorch's modules. With a
GPU it is left alone, since the order in which CUDA's objects are freed is under test there.
"""

import atexit
import gc
import os

if "TESTS_WITHOUT_GPU" in os.environ:  # see conftest.py
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)

# Under another name it is run by the doctor, which has to see PyTorch being imported.
if os.environ.get("TESTS_WARM_SERVER") and __name__ == "sitecustomize":
    import warm

    warm.stand_in()
