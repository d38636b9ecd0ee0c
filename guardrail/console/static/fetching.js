// The element with this id in a page of the console; null if we are signed out, or it is down.
export async function fetchElement(address, id) {
  const html = await fetch(address).then((response) => response.text(), () => "");
  return new DOMParser().parseFromString(html, "text/html").getElementById(id);
}
