"""The entry point of a worker process."""

import gc

if __name__ == "__main__":
    gc.set_threshold(50_000)  # at the default threshold, collections take 10% of the import time and free nothing
    from puna.runtime.workers.worker import main

    main()
