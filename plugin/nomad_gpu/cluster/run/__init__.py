"""`nomad-gpu run`: one command as one batch job, followed to its end.

request    what the user asks for
prepare    checks it against the cluster, by the rules of `fit` or the questions of `probes`
job_file   writes the job, which runs the command through `launch.sh` and `terminal.sh`
submit     sends it once
follow     follows it, with `watch`, `waiting`, `logs` and `terminal`
outcome    says what the allocation's state means
watchdog   stops the job, however the client ends
"""
