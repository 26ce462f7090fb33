"""The work of `ioaf evaluate`, which goes from a model and a test set to a report and a proof.

`run.py` conducts it. The test set is divided into *chunks*, of which only one is in memory at a
time. `clean_pass.py` scores them all without an attack, and `plausibility.py` says whether that
accuracy can be right. `chunks.py` then repairs each chunk and joins the results.
`progress_folder.py` keeps those until the end, so that a killed run resumes, and `ranks.py` shares
the chunks among the processes of `torchrun`.

Only `request.py` can be imported without torch.
"""
