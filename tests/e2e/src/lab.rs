//! A running lab, which is a simulated VPC with its nodes and hosts. It is controlled through `eniac-sim`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::process::{program, stdout_of};
use crate::{Host, eventually};

pub struct Lab {
    pub name: String,
}

impl Lab {
    pub(crate) fn build(scenario: &str, options: &[String]) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        assert!(nix::unistd::geteuid().is_root(), "labs need root; run the tests with `cargo xtask test`");
        // Without a separate descriptor table, another test's child process holds this test's sockets between fork
        // and exec, so a dropped socket may still be open.
        unshare(CloneFlags::CLONE_FILES).unwrap();
        let (_, max_descriptors) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, max_descriptors, max_descriptors).unwrap();

        let file = tempfile::NamedTempFile::with_suffix(".toml").unwrap();
        fs::write(&file, scenario).unwrap();
        let lab = Self { name: format!("t{}x{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed)) };
        stdout_of("up", lab.command("up").arg(file.path()).args(options).output().unwrap());
        lab
    }

    /// The command `eniac-sim VERB LAB`. The verb may be two words.
    pub fn command(&self, verb: &str) -> Command {
        let mut command = Command::new(program("eniac-sim"));
        command.args(verb.split(' ')).arg(&self.name);
        command
    }

    #[track_caller]
    pub fn sim(&self, verb: &str, arguments: &[&str]) -> String {
        stdout_of(verb, self.command(verb).args(arguments).output().unwrap())
    }

    /// Sets a fault of the simulator, written as `NAME=VALUE`.
    pub fn fault(&self, fault: &str) {
        self.sim("fault", &[fault]);
    }

    pub fn host(&self, name: &str) -> Host {
        Host::new(&self.name, name)
    }

    pub fn node(&self) -> Host {
        self.host("node1")
    }

    /// Starts the agent, and waits until it can serve a pod. The settings apply to this start only.
    #[track_caller]
    pub fn start_agent(&self, settings: &[&str]) {
        stdout_of("agent start", self.start_command(settings).output().unwrap());
    }

    /// Starts an agent that is not expected to become ready, and waits until it answers.
    pub fn start_unready_agent(&self, settings: &[&str]) {
        self.start_command(settings).args(["--timeout", "1"]).output().unwrap();
        eventually("the agent answers", || self.node().succeeds("eniac status"));
    }

    /// Starts an agent that is expected to exit, and returns its error output.
    pub fn start_failing_agent(&self, settings: &[&str]) -> String {
        let output = self.start_command(settings).output().unwrap();
        assert!(
            !output.status.success() && self.state()["agents"]["node1"].is_null(),
            "the agent is running"
        );
        String::from_utf8_lossy(&output.stderr).into_owned()
    }

    /// Starts an agent with invalid settings, returns the output of `eniac status`, and kills the agent.
    pub fn status_with_invalid_settings(&self, settings: &[&str]) -> String {
        self.start_unready_agent(settings);
        eventually("the agent reports the invalid settings", || {
            !self.status()["problems"].to_string().contains("still getting")
        });
        let node = self.node();
        let status = self.node().run("eniac status");
        assert!(node.succeeds("eniac probe live") && !node.succeeds("eniac probe ready"), "{status}");
        self.kill_agent();
        status
    }

    fn start_command(&self, settings: &[&str]) -> Command {
        let mut command = self.command("agent start");
        command.args(settings.iter().flat_map(|setting| ["--env", setting]));
        command
    }

    pub fn kill_agent(&self) {
        self.sim("agent kill", &[]);
    }

    pub fn restart_agent(&self, settings: &[&str]) {
        self.kill_agent();
        self.start_agent(settings);
    }

    /// Returns the node's path of the kind `key`, such as `manifests` or `logs`, as `eniac-sim state` reports it.
    pub fn path(&self, key: &str) -> PathBuf {
        self.state()[key]["node1"].as_str().unwrap().into()
    }

    /// Atomically writes a file in the folder of manifests, which the agent watches in place of an API server.
    pub fn write_manifest(&self, file: &str, contents: &str) {
        replace_file(&self.path("manifests"), file, contents);
    }

    /// Like `write_manifest`, on every node.
    pub fn write_manifest_everywhere(&self, file: &str, contents: &str) {
        for folder in self.state()["manifests"].as_object().unwrap().values() {
            replace_file(Path::new(folder.as_str().unwrap()), file, contents);
        }
    }

    pub fn write_eniconfig(&self, name: &str, spec: &str) {
        let object = format!("kind: ENIConfig\nmetadata: {{name: {name}}}\nspec: {{{spec}}}\n");
        self.write_manifest(&format!("eniconfig-{name}.yaml"), &object);
    }

    pub fn log(&self) -> String {
        read_log(&self.path("logs"))
    }
}

fn replace_file(folder: &Path, file: &str, contents: &str) {
    fs::write(folder.join("draft"), contents).unwrap();
    fs::rename(folder.join("draft"), folder.join(file)).unwrap();
}

fn read_log(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking()
            && let Ok(state) = self.command("state").output()
            && let Ok(state) = serde_json::from_slice::<serde_json::Value>(&state.stdout)
        {
            let log = read_log(Path::new(state["logs"]["node1"].as_str().unwrap_or_default()));
            let end: Vec<_> = log.lines().skip(log.lines().count().saturating_sub(40)).collect();
            eprintln!(
                "--- the agent's log ends:\n{}\n--- the VPC dropped: {}",
                end.join("\n"),
                state["dropped"]
            );
        }
        // If `down` had to remove hundreds of BPF links, they would queue for one kernel lock, and the agents of
        // other labs would stall for seconds.
        let detach = "set -- /sys/fs/bpf/eniac/current/pod_links/*
                      [ $# -lt 50 ] || printf 'link detach pinned %s\\n' \"$@\" | bpftool batch file -";
        let _ = self.node().command().args(["sh", "-c", detach]).output();
        let down = self.command("down").output();
        assert!(
            std::thread::panicking() || down.is_ok_and(|down| down.status.success()),
            "{} is still up",
            self.name
        );
    }
}
