fn main() -> std::process::ExitCode {
    slurm_preflight::run_command()
}
