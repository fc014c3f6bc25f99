//! Runs a command in a pseudo-terminal, and keeps the screen that a VT100 would show.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use nix::libc;
use nix::pty::{Winsize, openpty};
use nix::sys::termios::{LocalFlags, tcgetattr};

use crate::eventually;

pub struct Terminal {
    child: Child,
    master: File,
    emulator: Arc<Mutex<vt100::Parser>>,
    reader: JoinHandle<()>,
}

fn window_size(columns: u16, rows: u16) -> Winsize {
    Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }
}

impl Terminal {
    pub fn start(mut command: Command, columns: u16, rows: u16) -> Self {
        let pty = openpty(&window_size(columns, rows), None).unwrap();
        command
            .stdin(pty.slave.try_clone().unwrap())
            .stdout(pty.slave.try_clone().unwrap())
            .stderr(pty.slave);
        // The command needs a controlling terminal to get SIGWINCH.
        // SAFETY: both calls are async-signal-safe, and take no pointer.
        unsafe {
            command.pre_exec(|| {
                libc::setsid();
                libc::ioctl(0, libc::TIOCSCTTY, 0);
                Ok(())
            });
        }
        let child = command.env("TERM", "xterm").env_remove("COLUMNS").spawn().unwrap();
        let master = File::from(pty.master);
        let emulator = Arc::new(Mutex::new(vt100::Parser::new(rows, columns, 0)));
        let (mut output, screen) = (master.try_clone().unwrap(), emulator.clone());
        let reader = thread::spawn(move || {
            let mut bytes = vec![0; 1 << 16];
            while let Ok(length @ 1..) = output.read(&mut bytes) {
                screen.lock().unwrap().process(&bytes[..length]);
            }
        });
        Self { child, master, emulator, reader }
    }

    pub fn screen(&self) -> vt100::Screen {
        self.emulator.lock().unwrap().screen().clone()
    }

    /// Waits until the screen's text satisfies `is_shown`, and returns that text.
    #[track_caller]
    pub fn await_text(&self, what: &str, is_shown: impl Fn(&str) -> bool) -> String {
        let mut text = String::new();
        eventually(what, || {
            text = self.screen().contents();
            is_shown(&text)
        });
        text
    }

    /// Returns the rows that were too long, so that the terminal had to continue them on the next row.
    pub fn overflowing_rows(&self) -> Vec<String> {
        let screen = self.screen();
        let rows = (0..).zip(screen.rows(0, screen.size().1));
        rows.filter(|(number, _)| screen.row_wrapped(*number)).map(|(_, row)| row).collect()
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, columns: u16, rows: u16) {
        self.emulator.lock().unwrap().screen_mut().set_size(rows, columns);
        // SAFETY: TIOCSWINSZ reads one `winsize`.
        let status =
            unsafe { libc::ioctl(self.master.as_raw_fd(), libc::TIOCSWINSZ, &window_size(columns, rows)) };
        assert_eq!(status, 0);
    }

    pub fn echoes_input(&self) -> bool {
        tcgetattr(&self.master).unwrap().local_flags.contains(LocalFlags::ECHO)
    }

    /// Waits until the command has ended, and all of its output is on the screen.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually("the command has ended", || self.reader.is_finished());
        self.child.wait().unwrap()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("--- the terminal shows:\n{}", self.screen().contents());
        }
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
