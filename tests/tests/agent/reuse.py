"""A guarded job connects to a stopped agent and exits, and an unguarded process takes its id."""

import json
import os
import signal
import socket
import subprocess
import sys

evalguard, cgroup = sys.argv[1:]
policy = os.path.join(os.path.dirname(__file__), "policies/nothing.toml")
agent = subprocess.Popen([evalguard, "agent"], stderr=subprocess.PIPE, text=True)
next(line for line in agent.stderr if "listening on" in line)
subprocess.run([evalguard, "attach", "--cgroup", cgroup, "--policy", policy, "--job", "one"], check=True)
agent.send_signal(signal.SIGSTOP)
os.waitpid(agent.pid, os.WUNTRACED)

connection = socket.socket(socket.AF_UNIX)
job = os.fork()
if job == 0:
    with open(f"{cgroup}/cgroup.procs", "w") as procs:
        procs.write("0")
    connection.connect(os.environ["EVALGUARD_STATE_DIR"] + "/agent.sock")
    connection.sendall(b"DELETE /v1/jobs/one HTTP/1.1\r\nHost: evalguard\r\n\r\n")
    os._exit(0)
os.waitpid(job, 0)

with open("/proc/sys/kernel/ns_last_pid", "w") as last:
    last.write(str(job - 1))
heir = subprocess.Popen(["sleep", "600"]).pid
print("same id:", heir == job)

agent.send_signal(signal.SIGCONT)
print(connection.recv(4096).decode())
print("still", json.loads(subprocess.check_output([evalguard, "status", "one", "--json"]))[0]["state"])
