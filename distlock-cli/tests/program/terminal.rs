//! `distlock run` on a terminal, which script(1) of util-linux provides.
#![cfg(target_os = "linux")]

use std::process::Command;

use distlock_test_support::{RedisServer, TestProcess};

use crate::rig::*;

#[tokio::test]
async fn it_shows_the_holder_and_lends_the_terminal_to_the_command() {
    let server = RedisServer::start();
    let held = connect(&server.url()).await.lock("job").await.unwrap();
    let job = r#"echo ready; read a; echo "first $a"; read a; echo "second $a""#;
    let session = r#""$PROGRAM" run job --wait forever -- sh -c "$JOB"; read b; echo "then $b""#;
    let mut script = Command::new("script");
    script
        .args(["-qec", session, "/dev/null"])
        .env("SHELL", "/bin/sh");
    script.envs([
        ("PROGRAM", PROGRAM),
        ("JOB", job),
        ("DISTLOCK_URL", &server.url()),
    ]);
    let mut terminal = TestProcess::of(&mut script);

    let holder = server_holder(&server).await;
    terminal
        .says(&format!("distlock: waiting for \"job\", held by {holder}"))
        .await;
    held.release().await.unwrap();
    terminal.says("ready").await;
    terminal.tell("one");
    terminal.says("first one").await;
    // Ctrl-Z.
    terminal.tell("\x1atwo");
    terminal.says("second").await;
    terminal.tell("three");
    terminal.says("then three").await;
}

async fn server_holder(server: &RedisServer) -> distlock::Holder {
    let status = connect(&server.url()).await.status("job").await.unwrap();
    status.unwrap().holder.unwrap()
}
