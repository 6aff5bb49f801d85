"""What a workload is: one model, its readers, sampling, scaling and a generator. Private."""
