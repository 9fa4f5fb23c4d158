"""A platform for vLLM whose worker recites replies in place of running a model. All the rest of the server is real."""


def platform_name():
    return "reciter.platform.Reciting"
