fn main() -> std::process::ExitCode {
    evalguard::cli::main()
}
