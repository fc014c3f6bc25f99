//! Asks the running agent for a document, from a command that runs in the async runtime.

use std::time::Duration;

use eniac_cni::client::Client;
use eniac_model::Problem;
use eniac_model::protocol::Request;
use serde::de::DeserializeOwned;

pub fn ask<T: DeserializeOwned>(request: Request, timeout: Duration) -> Result<T, Problem> {
    tokio::task::block_in_place(|| Client::connect()?.ask(request, timeout)?.document())
}
