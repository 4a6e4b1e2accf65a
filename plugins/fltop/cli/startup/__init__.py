"""`fltop run` puts this directory on PYTHONPATH, so that Python imports its `sitecustomize`."""
