// Each command on the page has a button that copies it.
for (const button of document.querySelectorAll(".copy")) {
  button.onclick = async () => {
    const command = button.previousElementSibling;
    getSelection().selectAllChildren(command);
    await navigator.clipboard.writeText(command.textContent).catch(() => document.execCommand("copy"));
    button.textContent = "Copied";
  };
}
