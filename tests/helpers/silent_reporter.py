"""A `Reporter` that prints nothing, for tests that call workflows directly."""

from contextlib import nullcontext


class SilentActivity:
    def update_progress(self, done, total, step):
        pass

    def log_output(self, line):
        pass

    def log_verbose(self, line):
        pass


class SilentReporter:
    is_verbose = False

    def __init__(self):
        self.messages = []
        self.findings = []

    def log_info(self, text):
        self.messages.append(text)

    def report_findings(self, findings):
        self.findings.extend(findings)

    def request_confirmation(self, question):
        return None

    def print_plan(self, plan):
        pass

    def start_activity(self, title):
        return nullcontext(SilentActivity())
