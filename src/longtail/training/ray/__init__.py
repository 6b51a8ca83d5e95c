"""`longtail train --ray`: workers that never wait for each other. docs/ray.md explains it."""
