import os

# Before SciPy is imported, or scikit-learn skips its array API check.
os.environ["SCIPY_ARRAY_API"] = "1"

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--every-dask-case", action="store_true", help="rather than a part of them")
