"""What `tfstream demo` runs: a daemon, two simulators and a trainer, each in a process of its own.

run             starts the processes, and is the trainer. Start here
simulator       records a pendulum through `adapters.gymnasium`
model           the network that the trainer fits
child_process   subprocesses that end when their parent does
"""
