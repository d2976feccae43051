import os

# Before SciPy is imported, or scikit-learn skips its array API check.
os.environ["SCIPY_ARRAY_API"] = "1"

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_configure(config):
    # The tests compare with the CPU's results, so "auto" must mean the CPU, in subprocesses too.
    if not config.getoption("--cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_addoption(parser):
    parser.addoption(
        "--cuda", action="store_true", help="show the GPU, for tests/networks/test_cuda.py"
    )
    parser.addoption("--every-dask-case", action="store_true", help="rather than a part of them")
    parser.addoption("--pipelines", type=int, default=21, help="how many random ones to check")
