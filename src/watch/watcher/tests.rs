//! The loop and its decisions, with a fake for Slurm and made-up sources.

use super::*;
use crate::finding::{Audience, Finding, Id, Owner, When};
use crate::gate::ending::JobFate;
use crate::gate::wire::{self, Frame, News, Reply, Token};
use crate::policy::{Options, Policy, Site};
use crate::watch::questions::{Answer, Question};
use crate::watch::sources::{Source, Woke};
use crate::watch::step::{Slurm, Step};
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, mpsc};

#[derive(Clone, Default)]
struct Fake(Arc<Mutex<Vec<String>>>);

impl Slurm for Fake {
    fn log(&self, line: &str) {
        self.0.lock().unwrap().push(line.into());
    }

    fn end_step(&self) -> io::Result<()> {
        self.log("end_step");
        Ok(())
    }

    fn comment_once(&self, line: &str) -> io::Result<()> {
        self.log(&format!("comment {line}"));
        Err(io::Error::other("it is down"))
    }

    fn fate(&self) -> JobFate {
        JobFate::Other
    }

    fn answer(&self, question: Question) -> Answer {
        Answer { is_requeued: false, text: format!("{question:?}") }
    }

    fn run_health_check(&self, _: &crate::sys::Outside) -> io::Result<Option<String>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn fault(&self, _: &str) -> bool {
        false
    }
}

impl Fake {
    fn count(&self, text: &str) -> usize {
        self.0.lock().unwrap().iter().filter(|line| line.contains(text)).count()
    }
}

/// Also the fake, and the pipe that stands for the user's terminal.
fn watcher(settings: &str) -> (Watcher, Fake, File) {
    let policy = Policy::resolve(&Site::parse(settings.split_whitespace(), None).0, &Options::default());
    let (step, fake) = (Step { token: Token::random().ok(), ..Step::made_up(2, policy) }, Fake::default());
    let mut watcher =
        Watcher::new(Context::new(step, Board::new().unwrap(), Arc::new(fake.clone()), Arc::default()));
    let (screen, terminal) = nix::unistd::pipe().unwrap();
    watcher.context.voice.terminal = Some(terminal);
    (watcher, fake, screen.into())
}

fn printed(watcher: Watcher, screen: File) -> String {
    drop(watcher);
    io::read_to_string(screen).unwrap()
}

fn fault() -> Finding {
    Finding::fail(Id::MemlockLow, Owner::Job, "low")
}

/// srun's end.
fn connect(watcher: &mut Watcher) -> TcpStream {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    watcher.receive(Gift::Srun, TcpStream::connect(listener.local_addr().unwrap()).unwrap().into());
    listener.accept().unwrap().0
}

fn turn(watcher: &mut Watcher) {
    let (_outside, doorbell) = Doorbell::pair().unwrap();
    watcher.sources.sleep(doorbell.as_fd(), None, &watcher.context).unwrap();
    watcher.sources.wake(&mut watcher.context);
}

#[test]
fn a_descriptor_of_the_wrong_kind_is_refused_and_logged() {
    let (mut watcher, fake, _screen) = watcher("");
    for gift in [Gift::Terminal, Gift::Shm, Gift::ShmCloses, Gift::Srun] {
        watcher.receive(gift, File::open("/dev/null").unwrap().into());
        watcher.receive(gift, std::os::unix::net::UnixStream::pair().unwrap().0.into());
    }
    assert_eq!((fake.count("descriptor is ignored"), watcher.context.voice.link.is_none()), (8, true));
    watcher.receive(
        Gift::ShmCloses,
        crate::watch::listen_for_closes().unwrap().as_fd().try_clone_to_owned().unwrap(),
    );
    watcher.receive(
        Gift::Shm,
        crate::sys::Dir::open("/".as_ref()).unwrap().as_fd().try_clone_to_owned().unwrap(),
    );
    assert_eq!(fake.count("descriptor is ignored"), 8);
}

#[test]
fn what_was_told_before_the_start_is_not_repeated_unless_it_is_worse() {
    let (mut watcher, fake, screen) = watcher("");
    let warning = Finding::warn(Id::MemlockLow, Owner::Job, "perhaps");
    watcher.context.board.note_told(&warning);
    watcher.context.publish("finding", When::Run, warning);
    watcher.context.publish("finding", When::Run, fault());
    assert_eq!(fake.count("when=run"), 1);
    assert_eq!(printed(watcher, screen), "\npreflight: FAIL memlock-low on gpu07: low\n");
}

#[test]
fn only_a_named_and_certain_finding_ends_the_step() {
    for (settings, audience, ends) in [
        ("default=strict", Audience::ByLevel, false),
        ("end=rdma", Audience::ByLevel, false),
        ("end=memlock", Audience::StrictAndReport, false),
        ("end=memlock skip=memlock-low", Audience::ByLevel, false),
        ("end=memlock", Audience::ByLevel, true),
    ] {
        let (mut watcher, fake, _screen) = watcher(settings);
        watcher.context.publish("finding", When::Run, fault().audience(audience));
        assert_eq!(
            (watcher.context.errands.due().is_some(), fake.count("event=ended") == 1),
            (ends, ends),
            "{settings}"
        );
    }
}

#[test]
fn what_srun_has_not_confirmed_is_printed_here() {
    for confirms in [true, false] {
        let (mut watcher, _, screen) = watcher("");
        let (mut srun, token) = (connect(&mut watcher), watcher.context.step.token.unwrap());
        watcher.context.publish("finding", When::Run, fault());
        assert_eq!(wire::receive(token, &srun, &mut Vec::new()), Frame::Whole(News::Finding(fault())));
        assert!(watcher.sources.are_busy(&watcher.context));
        if confirms {
            srun.write_all(&wire::encode(token, &Reply::Heard).unwrap()).unwrap();
        }
        drop(srun);
        while watcher.context.voice.link.is_some() {
            turn(&mut watcher);
        }
        assert_eq!(printed(watcher, screen).is_empty(), confirms);
    }
}

/// Always ready, and never of use.
struct Noisy(File, Arc<Mutex<u32>>);

impl Source for Noisy {
    fn interest<'a>(&'a self, _: &'a Context) -> Option<(BorrowedFd<'a>, PollFlags)> {
        Some((self.0.as_fd(), PollFlags::POLLIN))
    }

    fn wake(&mut self, _: PollFlags, _: &mut Context) -> Woke {
        self.0.read_exact(&mut [0]).unwrap();
        *self.1.lock().unwrap() += 1;
        Woke::InVain
    }

    fn pause(&self) -> Duration {
        Duration::from_secs(3600)
    }
}

#[test]
fn a_noisy_source_is_put_to_rest() {
    let ((mut watcher, _, _screen), wakeups) = (watcher(""), Arc::<Mutex<u32>>::default());
    watcher.sources.add(Noisy(File::open("/dev/zero").unwrap(), Arc::clone(&wakeups)));
    let (_outside, doorbell) = Doorbell::pair().unwrap();
    for _ in 0..100 {
        watcher.sources.sleep(doorbell.as_fd(), Some(Instant::now()), &watcher.context).unwrap();
        watcher.sources.wake(&mut watcher.context);
    }
    assert_eq!(*wakeups.lock().unwrap(), 20);
}

#[test]
fn an_end_that_is_still_due_is_made_before_the_thread_stops() {
    let (mut watcher, fake, _screen) = watcher("end=memlock");
    watcher.context.publish("finding", When::Run, fault());
    let ((outside, doorbell), (requests, inbox)) = (Doorbell::pair().unwrap(), mpsc::channel());
    requests.send((Request::Stop, None)).unwrap();
    outside.ring(0, None);
    watcher.run(&doorbell, &inbox);
    assert_eq!(fake.count("end_step"), 1);
}

#[test]
fn a_comment_is_offered_once_and_a_call_that_fails_is_tried_a_few_times() {
    let (mut watcher, fake, _screen) = watcher("comment=1");
    let context = &mut watcher.context;
    context.publish("finding", When::End, fault());
    context.publish("finding", When::End, Finding::fail(Id::DiskFull, Owner::Job, "full"));
    let mut setbacks = Vec::new();
    while let Some(due) = context.errands.due() {
        setbacks.extend(
            context
                .errands
                .run_due(&context.slurm, &context.shared, due)
                .into_iter()
                .map(|setback| setback.words),
        );
    }
    assert_eq!(
        (fake.count("comment preflight: event=finding id=memlock-low"), fake.count("comment ")),
        (6, 6)
    );
    assert!(
        matches!(&setbacks[..], [first, last] if first.contains("trying again") && last.contains("giving up"))
    );
}

#[test]
fn a_question_is_answered_and_a_task_that_asks_nothing_is_not_waited_for() {
    let (mut watcher, _, _screen) = watcher("");
    let (own, watchers) = questions::pose(&Question::WhyRequeued).unwrap();
    watcher.receive(Gift::Question, watchers.into());
    assert_eq!(questions::await_answer(&own).unwrap().text, "WhyRequeued");
    let (silent, watchers) = std::os::unix::net::UnixStream::pair().unwrap();
    watcher.receive(Gift::Question, watchers.into());
    assert!(questions::await_answer(&silent).is_err());
}
