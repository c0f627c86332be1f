-- nbdev links each definition to its source in the repository, which has no public address.
function Link(link)
  if link.target:match("blob/main/") then
    return {}
  end
end
