"""Commands that show samples or move them between formats.

ls, inspect, tail   read a source, a dataset or files, and change nothing
convert, export     write datasets; `dataset_options` has the options and the report that they share
demo                runs `tfstream.demo`, and prints its progress
"""
