"""`nomad-gpu run`: one command as one batch job, followed to its end.

request    what the user asks for
prepare    checks it against the cluster, by the rules of `fit` or the questions of `probes`
job_file   writes the job, whose main task is `launch.sh`
follow     submits and follows it, with `waiting`, `logs` and `terminal`
outcome    says what the allocation's state means
watchdog   stops the job, however the client ends
"""
