"""One request with every plan that is offered for it, and jobs that run any of those."""

import math
from functools import cached_property
from unittest.mock import patch

import numpy as np

from engines import kernel, memory
from engines.execution.executable import Executable
from engines.execution.job import Job
from engines.ops.graph import Graph, Link, Node
from engines.ops.request import Request, TensorSpec
from engines.planner.choice import survey
from engines.planner.placement import Placement, step_for

POISON = 0x7B


def poisoned_allocator(shape, dtype, _):
    """Recycled memory may hold the answer."""

    def allocate():
        array = memory.empty(shape, dtype)
        array.reshape(-1).view(np.uint8)[:] = POISON
        return array

    return allocate


class Trial(Job):
    """A job of one step."""

    plan = None  # The one that runs.

    @property
    def result(self):
        return next(iter(self.results.values()))

    def finish(self):
        super().finish()
        return self.result


class Planned:
    allocator = staticmethod(poisoned_allocator)

    def __init__(self, runtime, request):
        self.runtime, self.request = runtime, request
        self.graph = Graph.of(request.config, request.operands)
        self.executable = runtime.plan(self.graph, request.specs)
        self.violations, self.outputs = self.executable.violations, self.executable.outputs
        self._executables = {}

    @property
    def out(self):
        return next(iter(self.outputs.values()))

    @property
    def chosen(self):
        self.executable.check()
        return self.executable.steps[0].plan

    @cached_property
    def plans(self):
        """The quickest first."""
        config = self.request.config
        kernels = self.runtime.planner.kernels_for(
            self.chosen.problem.family, config.engine, config.kernel
        )
        return survey(self.chosen.problem, kernels).plans

    def start(self, tensors, plan=None, deadline=math.inf):
        """Jobs of one plan on tensors of one layout share an executable, as a server's do."""
        key = plan or self.chosen, Request.of(self.request.config, tensors)
        if key not in self._executables:
            self._executables[key] = self._compile(*key)
        job = Trial.start(self._executables[key], self.graph, tensors, deadline, timed=True)
        (job.plan,) = self._executables[key].plans
        return job

    def _compile(self, plan, request):
        (usual,), links = self.executable.steps, self.executable.links
        step = step_for(self.runtime.planner, request, usual.linked, usual.resolution, plan)
        placement = Placement(self.graph, (), [step], links, self.outputs)
        executable = Executable(placement, self.runtime.shelf)
        with patch.object(memory, "allocator", self.allocator):
            executable.compile()
        return executable


def one_launch_at_a_time():
    return patch.object(kernel, "WINDOW_SECONDS", 0)


def start_graph(runtime, graph, tensors, deadline=math.inf):
    """The job, and its executable."""
    specs = tuple((name, TensorSpec.of(each)) for name, each in tensors.items())
    executable = runtime.plan(graph, specs)
    return Job.start(executable, graph, tensors, deadline, timed=True), executable


def chain_of(*steps, outputs=None):
    """Each step is a config, and for each operand an input's name or an earlier step's place."""
    nodes = tuple(
        Node(
            config, tuple(sorted((x, Link(y) if type(y) is int else y) for x, y in sources.items()))
        )
        for config, sources in steps
    )
    return Graph(nodes, outputs and tuple((name, Link(place)) for name, place in outputs.items()))
