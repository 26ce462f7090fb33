"""Holds models whose output is not a class, with their data and with tailored attacks.

Nothing here imports the package, so that the benchmarks can judge the package with it.

- `segmentation` gives two networks on CamVid, and the points of SEA on them. It draws on `camvid`,
  `unet`, `training`, `sea` and `pixel_scores`.
- `verification` gives a pretrained embedding model with pairs of photos, and its tailored attack.
- `loops` has the attacks that a researcher would write by hand.
- `apgd`, `ball` and `cache` serve both tasks.

benchmarks/outputs.py is the benchmark that uses them.
"""
