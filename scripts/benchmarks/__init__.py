"""The parts of benchmark.py and benchmark_gpu.py.

    cases      every case: its name, input sizes, job and peers
    commands   the jobs of the commands
    library    the jobs of the Python entry points
    peers      the same jobs in other libraries
    inputs     the generated inputs
    table      the Markdown table
    measuring  time and memory
    training   one training epoch, in this project, timm and transformers

The last two need only the core, and run on Python 3.12.
"""
