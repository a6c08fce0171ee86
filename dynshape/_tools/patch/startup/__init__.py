"""The folder that `dynshape exec` puts on PYTHONPATH. Any module here would hide the program's."""
