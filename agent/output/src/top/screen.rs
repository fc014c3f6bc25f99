//! The live view, which takes the whole terminal until the user quits.

use std::io::{self, Read, Write};
use std::pin::pin;

use crossterm::cursor::{Hide, MoveTo, Show};
use crossterm::style::Print;
use crossterm::terminal::{self, Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{execute, queue};
use eniac_model::Problem;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::render::{Length, render};
use super::sample::Sample;
use super::view::View;
use crate::width::start_of;

const CTRL_C: u8 = 3;
/// The size of a terminal that does not report one.
const DEFAULT_SIZE: (u16, u16) = (80, 24);

/// Shows each sample that `take_sample` returns, until the user quits or a sample fails.
pub async fn watch(
    mut view: View,
    mut take_sample: impl AsyncFnMut() -> Result<Sample, Problem>,
) -> Result<(), Problem> {
    let listen = |kind| signal(kind).map_err(unusable);
    let mut resize = listen(SignalKind::window_change())?;
    let mut terminate = listen(SignalKind::terminate())?;
    let mut interrupt = listen(SignalKind::interrupt())?;
    let screen = Screen::enter().map_err(unusable)?;
    let mut keys = read_keys().map_err(unusable)?;
    let mut shown = None;
    loop {
        let mut next = pin!(take_sample());
        shown = loop {
            screen.draw(&mut shown, &view).map_err(unusable)?;
            tokio::select! {
                sample = &mut next => break Some(sample?),
                Some(key) = keys.recv() => match key {
                    b'q' | b'Q' | CTRL_C => return Ok(()),
                    b's' => view.sort = view.sort.next(),
                    _ => {}
                },
                _ = resize.recv() => {}
                _ = terminate.recv() => return Ok(()),
                _ = interrupt.recv() => return Ok(()),
            }
        };
    }
}

fn unusable(error: io::Error) -> Problem {
    Problem::new(
        format!("the terminal cannot be used: {error}"),
        "Print one sample instead, for example with `| cat`.",
    )
}

/// The thread blocks in its read until the process ends.
fn read_keys() -> io::Result<mpsc::Receiver<u8>> {
    let (sender, keys) = mpsc::channel(16);
    let read = move || {
        io::stdin().lock().bytes().map_while(Result::ok).try_for_each(|key| sender.blocking_send(key))
    };
    std::thread::Builder::new().spawn(read).map(|_| keys)
}

/// The terminal is restored when this value is dropped.
struct Screen;

impl Screen {
    fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self;
        execute!(io::stdout(), EnterAlternateScreen, Hide).map(|()| screen)
    }

    fn draw(&self, sample: &mut Option<Sample>, view: &View) -> io::Result<()> {
        let size = terminal_size::terminal_size_of(io::stdout()).map(|(width, height)| (width.0, height.0));
        let (width, height) = size.unwrap_or(DEFAULT_SIZE);
        let text = sample.as_mut().map_or("Measuring.".into(), |sample| {
            view.sort(sample);
            render(sample, view, Some(width.into()), Length::Screen(height.into()))
        });
        // The frame is written at once, so that the terminal never shows half of one.
        let mut frame = Vec::new();
        let mut lines = text.lines();
        for row in 0..height {
            let line = start_of(lines.next().unwrap_or_default().chars(), width.into());
            queue!(frame, MoveTo(0, row), Clear(ClearType::UntilNewLine), Print(line))?;
        }
        let mut out = io::stdout().lock();
        out.write_all(&frame).and_then(|()| out.flush())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(io::stdout(), Show, LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}
