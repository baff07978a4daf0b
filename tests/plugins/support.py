from pointserve.backends import Backend
from pointserve.backends.extensions import find_extensions
from pointserve.backends.verification import create_test_run
from pointserve.core.device import HOST
from pointserve.core.primitive import NUMPY_KERNELS
from pointserve.operators import OPERATORS


def compute_with_numpy(call, run):
    run.select_device(HOST, NUMPY_KERNELS)
    return call.plan().outputs


def list_example_extensions(name):
    operator = OPERATORS[name]
    requests = [example.build_request() for example in operator.examples]
    calls = [operator.bind_request(create_test_run(), request) for request in requests]
    return [extension for call in calls for extension in find_extensions(call)]


class CorrectPlugin(Backend):
    priority = 10

    def run(self, call, run):
        return compute_with_numpy(call, run)
