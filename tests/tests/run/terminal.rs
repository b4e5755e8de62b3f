//! A job has a terminal of its own, which behaves as the caller's would.

use evalguard_tests::{CommandExt, Lab, binary};

/// Drives an interactive shell on a terminal. `$E` is evalguard.
const DRIVER: &str = r#"
import fcntl, os, pty, struct, sys, termios, time
os.environ.update(E=sys.argv[1], PS1='prompt> ', TERM='dumb')
shell, terminal = pty.fork()
if shell == 0:
    os.execvp('bash', ['bash', '--norc', '--noediting'])
seen = b''
def expect(text):
    global seen
    while text.encode() not in seen:
        read = os.read(terminal, 4096)
        os.write(1, read)
        seen += read
    before, _, seen = seen.partition(text.encode())
    return before.decode()
def send(text): os.write(terminal, text.encode())
def resize(rows, columns): fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack('4H', rows, columns, 0, 0))
def raw():
    while termios.tcgetattr(terminal)[3] & termios.ICANON: time.sleep(.01)
resize(31, 91)
expect('prompt> ')
settings = termios.tcgetattr(terminal)
"#;

fn drive(script: &str) {
    let lab = Lab::new();
    lab.node().write("/etc/sudoers", "Defaults use_pty, !fqdn\nroot ALL=(ALL) NOPASSWD:SETENV: ALL\n");
    let script = format!("{DRIVER}{script}\nassert termios.tcgetattr(terminal) == settings");
    lab.node().command("python3").args(["-c", &script]).arg(binary()).outcome().success();
}

#[test]
fn typing_size_and_ctrl_c_reach_the_job() {
    drive(
        r#"
send('''$E run -- sh -c 'tty; stty size; read word </dev/tty; echo "<$word>"; trap "stty size" WINCH; echo $((1+1))go; while :; do sleep .05; done'\n''')
expect('/dev/console\r\n31 91\r\n'); raw()
send('typed\r'); expect('<typed>\r\n2go')
resize(40, 100); expect('40 100')
send('\x03'); expect('prompt> ')
send('echo status $?\n'); expect('status 130')"#,
    );
}

#[test]
fn ctrl_z_fg_and_the_background_work() {
    drive(
        r#"
send('''$E run -- sh -c 'echo $((1+1))go; read word; echo "<$word>"'\n''')
expect('2go'); raw()
send('\x1a'); expect('Stopped'); expect('prompt> ')
send('fg\n'); raw()
send('again\r'); expect('<again>'); expect('prompt> ')
send('''$E run -- sh -c 'echo $((2+2))go' & wait $!; echo status $?\n''')
expect('4go'); expect('status 0')"#,
    );
}

#[test]
fn the_job_cannot_type_on_the_callers_terminal() {
    drive(
        r#"
send('''$E run --user root -- python3 -c 'import fcntl, os, termios; print("device", os.fstat(0).st_rdev, end=";"); fcntl.ioctl(0, termios.TIOCSTI, b"x")'\n''')
expect('\n')
output = expect('prompt> ')
assert 'PermissionError' in output
assert int(output.split('device ')[1].split(';')[0]) != os.stat(f'/proc/{shell}/fd/0').st_rdev"#,
    );
}

#[test]
fn a_job_that_stops_itself_does_not_stop_its_caller() {
    drive(
        r#"
send('''$E run -- sh -c 'echo $((1+1))go; read word; kill -STOP $$; sleep 1000'\n''')
expect('2go'); raw(); send('\r')
while termios.tcgetattr(terminal) != settings: time.sleep(.01)
send('\x03')
assert 'Stopped' not in expect('prompt> ')
send('echo status $?\n'); expect('status 130')"#,
    );
}

/// The job waits in a builtin, since dash loses a SIGINT that arrives while it forks.
#[test]
fn ctrl_z_and_ctrl_c_work_through_sudo() {
    drive(
        r#"
send('''sudo --preserve-env=EVALGUARD_STATE_DIR $E run -- sh -c 'echo $((1+1))go; read word; echo "<$word>"; read word'\n''')
expect('2go'); raw()
send('\x1a'); expect('Stopped'); expect('prompt> ')
send('fg\n'); raw()
send('again\r'); expect('<again>')
send('\x03'); expect('prompt> ')
send('echo status $?\n'); expect('status 130')"#,
    );
}
