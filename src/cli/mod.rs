pub fn run_command() -> std::process::ExitCode {
    std::process::ExitCode::SUCCESS
}
