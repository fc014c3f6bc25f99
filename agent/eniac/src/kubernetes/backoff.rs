//! Pauses between tries, spread so that a fleet does not return to the API server in step.

use std::time::Duration;

const SHORTEST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(16);

#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    pub async fn wait(&mut self) {
        self.0 = (self.0 * 2).clamp(SHORTEST, LONGEST);
        tokio::time::sleep(self.0.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
    }
}
