//! Takes in the messages of the node's first task, and its verdict.

use super::gpus;
use super::watcher::Watcher;
use crate::channel::Message;
use crate::os::TaskFd;
use crate::questions::Question;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use step::node::Event;
use step::signs::complaints;

/// This is more than the channel holds. A task that never stops sending must not keep the watcher from its other work.
const MESSAGES_IN_A_ROW: usize = 4096;

impl Watcher {
    pub fn read_channel(&mut self) {
        self.take_messages();
        if self.has_verdict {
            return;
        }
        // The verdict is read after the messages, since the wake-up for it may have been among them.
        let Some(verdict) = self.prepared.page.verdict() else {
            return;
        };
        // The task may have sent more between the last message that was read and its verdict.
        self.take_messages();
        self.has_verdict = true;
        self.start.verdict = verdict;
        let start = std::mem::take(&mut self.start);
        self.feed(Event::Decided(start));
    }

    fn take_messages(&mut self) {
        for _ in 0..MESSAGES_IN_A_ROW {
            let Some(received) = self.channel.receive() else {
                break;
            };
            if let Some(message) = received.message {
                self.take_message(message, received.fd);
            }
        }
    }

    fn take_message(&mut self, message: Message, fd: Option<OwnedFd>) {
        match message {
            Message::Descriptor(kind) => {
                if let Some(fd) = fd {
                    self.take_descriptor(kind, fd);
                }
            }
            Message::RankOffset(offset) => self.rank_offset = offset,
            Message::CommandIsUnusable => self.inspector.task_found_the_command_unusable = true,
            Message::Gpus(numbers) => {
                for number in numbers {
                    self.gpus.add(number);
                }
                gpus::identify(self.gpus);
            }
            Message::Commands(commands) => self.feed(Event::Commands(commands)),
            Message::Told(id, level) => self.start.note_told(id, level),
            Message::NodeIsAtFault => {
                // The health check starts at once, since a requeue may follow, which ends this process.
                self.feed(Event::NodeIsAtFault);
                self.feed(Event::Timer);
            }
            Message::Refused(id, owner) => self.start.refusal = Some((id, owner)),
            Message::Ask(question) => self.take_question(question),
        }
    }

    fn take_question(&mut self, question: Question) {
        let asker = self.channel.asker_of(&question);
        match question {
            Question::WhyRequeued => {
                // The answer costs a call to slurmctld, which a task must not have root repeat.
                let is_batch = self.prepared.step.origin.step.is_batch();
                if is_batch && !std::mem::replace(&mut self.has_said_why_requeued, true) {
                    asker.answer(&self.why_requeued());
                }
            }
            Question::Requeue(request) => {
                self.asker = Some(asker);
                self.feed(Event::AskedToRequeue(request));
            }
        }
    }

    fn take_descriptor(&mut self, kind: TaskFd, fd: OwnedFd) {
        if !kind.is(&fd) {
            return self.complain(&complaints::descriptor_is_ignored(&kind));
        }
        match kind {
            TaskFd::Terminal => {
                self.output.terminal = Some(fd);
                self.feed(Event::HasTerminal);
            }
            TaskFd::Srun => self.take_over_srun(fd.into()),
            TaskFd::ShmCloses => self.shm.listen(fd),
            TaskFd::Shm | TaskFd::Cwd | TaskFd::Tmpdir | TaskFd::Tmp => {
                let sender = self.tasks.first().map_or(0, |task| task.pid);
                let before = &self.prepared.in_use;
                self.directories.add(kind, fd, sender, before);
            }
        }
    }

    fn take_over_srun(&mut self, stream: TcpStream) {
        if stream.set_nonblocking(true).is_ok() && stream.set_nodelay(true).is_ok() {
            self.srun = Some((stream, Vec::new()));
            self.start.has_reached_srun = true;
            self.feed(Event::SrunReached);
        }
    }
}
