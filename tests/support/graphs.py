"""CUDA graphs, for the tests that have a GPU."""

import torch


def capture(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result
