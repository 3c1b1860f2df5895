fn main() -> std::io::Result<()> {
    preflight_cli::ping::node::run()
}
