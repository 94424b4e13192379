def spread(trace, strategy, devices):
    return None
